"""`rushlight.explain`: what a model was compiled into, and where its time goes."""
