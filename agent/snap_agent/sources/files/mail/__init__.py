"""Extract the attachments of mail messages and mailboxes."""
