"""What all jobs on files of rows share: readers, writers, and one driver that can resume."""
