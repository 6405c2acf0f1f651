"""Reading slides and tiles, tissue masks, stain and the store."""
