"""Ways to learn a label from bags of tiles, and the validation that they share."""
