"""The frames codec: whole scenes as decimal text, as the public data set's own models read them."""
