"""Results as text and tables, for a terminal and for a notebook. It is given plain frames."""
