"""Making the teacher, and calling it as the step called the student."""
