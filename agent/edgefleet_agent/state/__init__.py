"""What a device keeps on its disk, all under one state folder."""
