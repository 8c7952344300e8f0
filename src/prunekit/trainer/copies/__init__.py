"""The copies of the network that the user's code keeps, such as a moving average or a mean teacher."""
