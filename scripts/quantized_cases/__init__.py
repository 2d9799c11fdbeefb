"""The parts of scripts/generate_layer_cases.py: the models, and one module for each library."""
