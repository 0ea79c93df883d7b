"""What other frameworks load by an entry point. Nothing else imports these."""
