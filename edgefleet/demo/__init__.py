"""The whole path on one machine, with a real model, real photos and real agents."""
