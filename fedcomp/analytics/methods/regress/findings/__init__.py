"""What each way of fitting adds to the results of a regression."""
