"""`plait.Engine`: Plait's update and saving in the user's own loop."""
