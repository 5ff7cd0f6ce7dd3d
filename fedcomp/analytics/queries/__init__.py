"""What a site works out from its rows, for the sites to add up."""
