"""Pictures: opening their files, and what each family of models makes of them."""
