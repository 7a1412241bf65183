"""Request handlers and planning. Requests and replies are serializable, and nothing prints."""
