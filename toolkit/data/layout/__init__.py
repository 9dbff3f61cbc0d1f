"""From stored examples to rows: which are kept, which are held out, and how they are packed."""
