"""Answers that use nothing of prunekit's but a plan. The tests and the zoo both compare with them."""
