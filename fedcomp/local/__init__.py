"""What runs at one party: tensor programs, TensorFlow graphs and Python functions."""
