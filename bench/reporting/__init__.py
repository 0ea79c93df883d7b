"""What the tables and the chart make of saved results."""
