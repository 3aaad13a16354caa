"""Text tables: where the table lies (`layout`), its rows (`records`) and its types (`values`)."""
