"""What people read: statistics, comparisons, figures and video."""
