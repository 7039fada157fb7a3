"""The checkpoints of Brax and MuJoCo Playground. They are only read."""
