"""`plait report`: runs drawn on one self-contained HTML page."""
