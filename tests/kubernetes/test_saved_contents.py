"""A session that was saved in one pod, resumed in another."""

from test_saved_contents import test_all_that_a_save_holds_comes_back_in_another_server

from .test_shared import backend

__all__ = ["backend", "test_all_that_a_save_holds_comes_back_in_another_server"]
