"""Starting function runs by forking a template process that has their libraries loaded."""
