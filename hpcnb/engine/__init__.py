"""What runs inside an allocation. Nothing here imports pandas, matplotlib or IPython."""
