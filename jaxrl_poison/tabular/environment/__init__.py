"""A model in the form that learners sample from."""
