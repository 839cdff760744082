"""Reports: a query in, a `Table` out."""
