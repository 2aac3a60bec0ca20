"""Model servers behind one interface: ids in, ids out."""
