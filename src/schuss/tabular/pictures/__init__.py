"""Columns whose cells are paths to pictures. A pretrained network turns each picture into features."""
