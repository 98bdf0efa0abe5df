"""The sections of report.html. They read only `ReportContent`, which holds no small count."""
