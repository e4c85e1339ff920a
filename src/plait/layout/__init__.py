"""Who holds what. Pure functions of shapes and degrees, with no torch and no process group."""
