"""The folder that the launcher puts on ``PYTHONPATH``. Any module here would shadow a program's."""
