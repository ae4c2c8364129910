"""Where writes go, and how far each site has got."""
