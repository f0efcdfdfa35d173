SELECT nextval('onbeat_tokens')
