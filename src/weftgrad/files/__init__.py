"""Internal. Getting files and writing them safely, whatever is in them."""
