"""The session that the public functions share, so that a model stays loaded from one call to the next."""

from cftokens.engine.session import Session

session = Session()
