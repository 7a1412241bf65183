"""Charts, tables and widgets of simulations."""
