"""From other sites' frames to the batches that Redis runs."""
