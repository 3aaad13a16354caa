"""The strategy "fused": an accelerator takes several steps in each window that it holds on the chip."""
