# Each daemon's --metrics address.
- targets: ["127.0.0.1:9877"]
