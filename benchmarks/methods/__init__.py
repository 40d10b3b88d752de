"""What DiCE, options, auxiliary losses and pruning gain over their controls."""
