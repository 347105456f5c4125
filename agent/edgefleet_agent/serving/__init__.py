"""Answering requests. Each loaded model lives in a worker process of its own."""
