"""Making the teacher, and calling it as the step called the student."""

from prunekit.distill.teacher.making import load_resized, load_teacher, make_teacher, placement

__all__ = ["load_resized", "load_teacher", "make_teacher", "placement"]
