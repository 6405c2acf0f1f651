"""The model file, and running a network at the fastest precision that agrees with fp32."""
