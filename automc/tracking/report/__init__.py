"""`report.html`: one offline page, with no script."""
