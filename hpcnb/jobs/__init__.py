"""Single jobs outside any experiment, with SAGA's operations and states."""
