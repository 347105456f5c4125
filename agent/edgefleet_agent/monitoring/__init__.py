"""What the device measures about its models and itself."""
