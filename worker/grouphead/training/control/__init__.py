"""What steers a run by its data and its test results: epochs, plateaus, the best, patience."""
