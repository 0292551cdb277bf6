"""From a file's rows to chats: columns, templates, gold answers and order."""
