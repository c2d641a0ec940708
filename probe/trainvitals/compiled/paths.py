"""How a compiled graph names what it reports. A path starts with one of these."""

# A module, from the model's root or from the block being called.
FROM_ROOT, FROM_BLOCK = "/", "."
# A name that the script gave to `tap` or `experts`.
TAP, EXPERTS = "#", "%"
