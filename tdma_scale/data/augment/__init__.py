"""How training varies images."""
