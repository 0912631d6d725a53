"""Ways to show a diagnosis. They read the model and decide nothing."""
