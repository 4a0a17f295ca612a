"""The stepper for any engine that offers only programs."""
